// Each kind of figure has one form: rates are percentages, and a mean reward is one too if every reward is 0 or 1.

const MISSING = "–";
const numberFormat = (options) => new Intl.NumberFormat("en", { roundingMode: "halfEven", ...options });
const NUMBER = numberFormat({ maximumFractionDigits: 3 });
const ONE_DECIMAL = numberFormat({ minimumFractionDigits: 1, maximumFractionDigits: 1 });
const THREE_DECIMALS = numberFormat({ minimumFractionDigits: 3, maximumFractionDigits: 3 });
const TIME = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export function number(value) {
  if (value == null) return MISSING;
  const isTiny = value !== 0 && Math.abs(value) < 0.001;
  return isTiny ? value.toExponential(1) : NUMBER.format(value);
}

export function percent(value) {
  if (value == null) return MISSING;
  const isTiny = value > 0 && value < 0.0005;
  return isTiny ? "<0.1%" : `${ONE_DECIMAL.format(100 * value)}%`;
}

export const decimal = (value) => (value == null ? MISSING : THREE_DECIMALS.format(value));
export const tenths = (value) => ONE_DECIMAL.format(value);
export const seconds = (value) => `${ONE_DECIMAL.format(value)} s`;

/** The form of these runs' mean rewards. */
export const meanFormat = (...runs) => (runs.every((run) => run?.binary) ? percent : decimal);

export function signed(value, format) {
  const size = format(Math.abs(value));
  if (size === format(0)) return size;
  return value > 0 ? `+${size}` : `−${size}`;
}

export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const phaseName = (phase) => phase.replace("heldout", "held-out");

/** A phase such as probes-28 has its step in its name. */
export function phaseAndStep(phase, step) {
  const hasOwnStep = /-[0-9]+$/.test(phase ?? "");
  const parts = [phase && phaseName(phase), step != null && !hasOwnStep && `step ${step}`];
  return parts.filter(Boolean).join(", ");
}

export const time = (iso) => (iso ? TIME.format(new Date(iso)) : MISSING);
