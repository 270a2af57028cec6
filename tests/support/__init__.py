"""What tests share. Nothing here imports cymempool."""
