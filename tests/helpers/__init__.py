"""What several test files share: tiny models, stand-ins and judges."""
