"""Object to small summary to HTML, SVG or text. Pure functions: nothing here knows IPython."""
