"""The agents that come with Etude."""
