"""Converting what earlier releases stored into today's forms. No other file knows an earlier format."""
