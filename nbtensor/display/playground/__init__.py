"""The playground's picture: a `Sight` is its summary, and `page.pieces` draws one."""
