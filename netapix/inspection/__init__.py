"""What a config or a weights file holds, for `netapix inspect`."""
