"""What the services that sample share: streams of many calls, and the chat APIs."""
