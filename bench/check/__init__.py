"""`actorbench check`: test actorbench itself on this device, against plain torch."""
