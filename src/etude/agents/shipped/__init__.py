"""The agents that come with Etude. Each uses only what yours can."""
