"""What the commands of `heliajax` call."""
