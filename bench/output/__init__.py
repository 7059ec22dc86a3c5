"""Tables, JSON, the Chrome trace and the HTML report."""
