// Numbers as the cards write them (display/numbers.py).

const trueMinus = (text) => text.replaceAll("-", "−");

/** The decimals of a grid whose largest size is `largest`; null asks for scientific form. */
function sharedDecimals(largest) {
  if (largest === 0) return 0;
  const exponent = Number(largest.toExponential(2).split("e")[1]);
  return exponent < -3 || largest >= 999999.5 ? null : Math.max(0, 2 - exponent);
}

function fixedText(value, decimals) {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "−inf";
  if (value === 0) return "0";
  if (decimals === null) return isWhole(value) ? trueMinus(String(value)) : numberText(value);
  const text = value.toFixed(decimals === 0 && Math.abs(value) < 10 && !isWhole(value) ? 1 : decimals);
  if (Number(text)) return trueMinus(text);
  const digit = Number(value.toPrecision(1)); // too small for this grid, but not 0
  return Math.abs(digit) < 1e-4 ? scientific(digit) : trueMinus(String(digit));
}

const isWhole = (value) => Number.isInteger(value) && Math.abs(value) < 1e15;
const scientific = (value) => trueMinus(value.toExponential(2).replace(/\.?0*e\+?/, "e"));

/** One number to 3 significant digits. */
function numberText(value) {
  const decimals = Number.isFinite(value) ? sharedDecimals(Math.abs(value)) : 0;
  if (decimals === null) return scientific(value);
  return fixedText(value, decimals && Number.isInteger(value) ? 0 : decimals);
}

/** The function that writes cell `i` of `grid`. Values beyond `depth` set no one's decimals. */
function cellWriter(grid, kind, depth) {
  if (kind === "b") return (i) => (grid.values[i] ? "True" : "False");
  const usual = grid.values.filter((value) => Math.abs(value) <= depth);
  let decimals = sharedDecimals(usual.reduce((most, value) => Math.max(most, Math.abs(value)), 0));
  if (decimals && !grid.imag && usual.every(Number.isInteger)) decimals = 0;
  const write = (value) => (Math.abs(value) > depth ? numberText(value) : fixedText(value, decimals));
  if (!grid.imag) return (i) => write(grid.values[i]);
  return (i) => `${write(grid.real[i])}${grid.imag[i] < 0 ? "" : "+"}${write(grid.imag[i])}j`;
}

export { cellWriter, numberText };
