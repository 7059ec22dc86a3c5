"""`--env`: gymnasium environments. It is an extra, so these import it only when they are used."""
