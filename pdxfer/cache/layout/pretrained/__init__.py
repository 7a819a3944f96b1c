"""From a model's config.json to its KVSpec."""
