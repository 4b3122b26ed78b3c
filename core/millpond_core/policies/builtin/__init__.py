"""The policies that come with Millpond. `policies.settings` has their names and keys."""
