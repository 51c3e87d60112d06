"""Write results as terminal text, JSON, JUnit XML, Markdown, HTML and trace files."""
