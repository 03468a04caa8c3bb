const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

export function formatValue(value: number, digits = 4): string {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "−∞";
  const rounded = Number(value.toPrecision(digits));
  const size = Math.abs(rounded);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

export function formatCount(count: number): string {
  return Math.round(count).toLocaleString("en");
}

export function formatCompact(count: number): string {
  return compactFormat.format(count).replace("K", "k");
}

/** In Dask's units, as the kernel's tables are. */
export function formatBytes(bytes: number): string {
  const mebibytes = Math.round(bytes / 2 ** 20);
  return mebibytes >= 1024 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${mebibytes} MiB`;
}

export function formatDuration(seconds: number): string {
  const whole = Math.ceil(seconds);
  const minutes = Math.floor(whole / 60);
  if (minutes === 0) return `${whole} s`;
  if (minutes < 60) return `${minutes} min ${whole % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function plural(count: number, noun: string): string {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}
