"""The drivers of each kind of device. They are imported only when such a device is used."""
