"""Reduces what the ranks report: composes the rules and the exchange."""
