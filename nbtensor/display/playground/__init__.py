"""The playground's picture: `page.pieces` draws a `PlaygroundState`."""
