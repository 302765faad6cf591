// Which part of a slice is in sight, and how large. Positions are in cells; sizes are in pixels.

const TALLEST_CELL = 24;
const THINNEST = 240; // a long, thin slice is stretched to this, so that it can be seen
const LINE_HEIGHT = 200;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

class Viewport {
  /** With `rows` null, the slice is a line. Cells grow to `widestCell`, which holds their digits. */
  constructor(rows, columns, widestCell, tallest) {
    this.isLine = rows === null;
    this.rows = rows ?? 1;
    this.columns = columns;
    this.widestCell = widestCell;
    this.height = this.isLine ? LINE_HEIGHT : Math.min(tallest, this.rows * TALLEST_CELL);
    this.width = 1;
    this.smallestBlock = 2.5;
    this.scale = 0; // as small as fits
    this.top = this.left = 0;
  }

  /** The scale at which all of the slice is in sight. */
  get fitting() {
    const rowsFit = this.isLine || this.rows * TALLEST_CELL <= this.height;
    const byHeight = rowsFit ? Infinity : this.height / this.rows;
    return Math.min(this.widestCell, this.width / this.columns, byHeight);
  }

  get cellWidth() {
    const least = Math.min(THINNEST, this.width) / this.columns;
    return Math.min(this.widestCell, Math.max(this.scale, this.fitting, least));
  }

  get cellHeight() {
    if (this.isLine) return this.height;
    const least = Math.min(THINNEST, this.height) / this.rows;
    return Math.min(TALLEST_CELL, Math.max(this.scale, this.fitting, least));
  }

  get showsDigits() {
    return this.cellWidth >= 0.8 * this.widestCell && this.cellHeight >= 16;
  }

  /** How many cells, down and across, make one point of the picture: powers of two. */
  get block() {
    const side = (cell) => 2 ** Math.max(0, Math.ceil(Math.log2(this.smallestBlock / cell)));
    return [side(this.cellHeight), side(this.cellWidth)];
  }

  /** The blocks that are in sight. */
  get area() {
    const block = this.block;
    const top = Math.floor(this.top / block[0]);
    const left = Math.floor(this.left / block[1]);
    const bottom = Math.min(this.rows, this.top + this.height / this.cellHeight);
    const right = Math.min(this.columns, this.left + this.width / this.cellWidth);
    const rows = Math.ceil(bottom / block[0]) - top;
    return { block, top, left, rows, columns: Math.ceil(right / block[1]) - left };
  }

  x(column) {
    return (column - this.left) * this.cellWidth;
  }

  y(row) {
    return (row - this.top) * this.cellHeight;
  }

  /** The [row, column] under a point, or null beside the slice. */
  cellAt(x, y) {
    const row = Math.floor(this.top + y / this.cellHeight);
    const column = Math.floor(this.left + x / this.cellWidth);
    return x >= 0 && y >= 0 && row < this.rows && column < this.columns ? [row, column] : null;
  }

  resize(width) {
    this.width = Math.max(1, width);
    this.pan(0, 0);
  }

  pan(dx, dy) {
    const beyond = (size, pixels, cell) => Math.max(0, size - pixels / cell);
    const { cellWidth, cellHeight } = this;
    this.left = clamp(this.left + dx / cellWidth, 0, beyond(this.columns, this.width, cellWidth));
    this.top = clamp(this.top + dy / cellHeight, 0, beyond(this.rows, this.height, cellHeight));
  }

  /** Zoom, and keep what is under the point (x, y) there. */
  zoom(factor, x, y) {
    const [row, column] = [this.top + y / this.cellHeight, this.left + x / this.cellWidth];
    const scale = Math.min(this.widestCell, Math.max(this.scale, this.fitting) * factor);
    this.scale = scale > this.fitting ? scale : 0;
    this.pan(this.x(column) - x, this.y(row) - y);
  }

  /** Put a cell near the middle, with whole cells at the top and the left. */
  centre(row, column) {
    this.top = row - Math.floor((this.height / this.cellHeight - 1) / 2);
    this.left = column - Math.floor((this.width / this.cellWidth - 1) / 2);
    this.pan(0, 0);
  }

  /** Pan as little as brings a cell into sight. */
  reveal(row, column) {
    const outside = (start, end, length) => (start < 0 ? start : Math.max(0, end - length));
    this.pan(
      outside(this.x(column), this.x(column + 1), this.width),
      outside(this.y(row), this.y(row + 1), this.height),
    );
  }
}

export { Viewport, clamp };
