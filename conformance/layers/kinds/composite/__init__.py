"""What the descriptions of composite layers share. It lies here since it builds on their children's."""
