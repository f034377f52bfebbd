"""All that sio stores."""
