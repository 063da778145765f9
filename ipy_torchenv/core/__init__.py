"""The plain types that the other packages pass around. Imports none of them, and no torch."""
