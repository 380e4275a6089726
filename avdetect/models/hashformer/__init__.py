"""HashFormer: stems, one SFA transformer, and hash codes that match lips to speech."""
