"""From loops to the instructions that C++ interprets."""
