"""Running the parts of a model that treat each token alone a few tokens at a time."""
