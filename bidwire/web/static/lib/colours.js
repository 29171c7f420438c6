// Each owner keeps one colour, on every page and from one visit to the next.

const COLOURS = 8;
const known = JSON.parse(localStorage.getItem("owners") ?? "[]");

export const colour = (number) => `var(--series-${number % COLOURS})`;

/** The first owners to be seen get one of their own. Later ones get that of their name's hash. */
export function colourOf(owner) {
  if (!known.includes(owner) && known.length < COLOURS) {
    known.push(owner);
    localStorage.setItem("owners", JSON.stringify(known));
  }
  const hash = () => [...owner].reduce((total, letter) => (total * 31 + letter.codePointAt(0)) % 9973, 0);
  return colour(known.includes(owner) ? known.indexOf(owner) : hash());
}
