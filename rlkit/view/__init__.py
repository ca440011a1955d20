"""Private. What is in a dump, for people: statistics, conversations, and their terminal and HTML views."""
