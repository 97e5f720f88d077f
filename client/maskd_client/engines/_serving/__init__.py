"""What the plug-ins for serving engines share."""
