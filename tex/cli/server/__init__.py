"""`tex serve`: `app.py` takes requests, `service.py` answers them, and `work.py` is what runs in its processes."""
