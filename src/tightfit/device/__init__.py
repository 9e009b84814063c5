"""The only code that knows one device from another. The rest of tightfit asks `backend_of(device)`."""
