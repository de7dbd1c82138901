"""What belongs to no one part: errors, settings, users' files, statistics."""
