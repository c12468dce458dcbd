"""Follows where each rank's steps spend their time, and notices when they get slower."""
