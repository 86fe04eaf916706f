"""`tex.Custom`: one kind of operator, whichever way its body is written."""
