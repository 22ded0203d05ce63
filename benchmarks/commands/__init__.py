"""Times every command and Python call as a whole process."""
