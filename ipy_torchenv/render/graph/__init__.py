"""The picture of a graph: from a trace to folded parts, to boxes, to text, DOT, SVG or PNG."""
