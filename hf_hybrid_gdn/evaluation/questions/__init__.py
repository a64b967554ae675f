"""The user's own documents and questions: reading them, answering them, and marking the answers."""
