"""Reading and writing scenes, captures and images."""
