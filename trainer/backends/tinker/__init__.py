"""Training through the Tinker API: hosted Tinker, or a SkyRL server. No model's weights come to this machine."""
