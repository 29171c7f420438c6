// Turns the chunks of a task's output into lines. Chunks may repeat, overlap, and split a character.

const MAX_LINE = 20_000;
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export class LogText {
  /** Each is {stream, text}. The stream "gap" says what is missing. */
  lines = [];
  /** Whether there is output before the first line. */
  isCut = false;
  #streams = {};

  constructor(maxLetters) {
    this.maxLetters = maxLetters;
    this.letters = 0;
  }

  add({ stream: name, offset, data }) {
    const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
    const isFirst = !this.#streams[name];
    const stream = (this.#streams[name] ??= { end: offset, decoder: new TextDecoder(), open: null });
    if (offset + bytes.length <= stream.end) return;
    if (offset > stream.end) {
      this.#append({}, "gap", `${offset - stream.end} bytes of ${name} are no longer kept`);
      stream.open = null;
    }
    let text = stream.decoder.decode(bytes.subarray(Math.max(stream.end - offset, 0)), { stream: true });
    stream.end = offset + bytes.length;
    if (isFirst && offset > 0) {
      this.isCut = true;
      text = text.slice(text.indexOf("\n") + 1);
    }
    text.split("\n").forEach((part, at) => {
      if (at > 0) {
        if (!stream.open) this.#append(stream, name, "");
        stream.open = null;
      }
      if (part) this.#append(stream, name, part);
    });
    this.#trim();
  }

  #append(stream, name, part) {
    // A line that goes on moves to the end, or a progress bar would be left behind by the other stream.
    const at = stream.open ? this.lines.lastIndexOf(stream.open) : -1;
    stream.open ??= { stream: name, text: "" };
    if (at >= 0) this.lines.splice(at, 1);
    else this.letters += stream.open.text.length + 1;
    this.lines.push(stream.open);
    const text = stream.open.text + part;
    // A progress bar draws itself anew after each carriage return.
    const kept = text.slice(text.replace(/\r{1,8}$/, "").lastIndexOf("\r") + 1);
    const shown = kept.length > MAX_LINE ? `…${kept.slice(-MAX_LINE)}` : kept;
    this.letters += shown.length - stream.open.text.length;
    stream.open.text = shown;
  }

  #trim() {
    let dropped = 0;
    while (this.letters > this.maxLetters && dropped < this.lines.length)
      this.letters -= this.lines[dropped++].text.length + 1;
    this.isCut ||= dropped > 0;
    this.lines.splice(0, dropped);
  }

  /** Runs of lines of one stream, without what would act on a terminal. */
  blocks() {
    const blocks = [];
    for (const { stream, text } of this.lines) {
      if (blocks.at(-1)?.stream !== stream || blocks.at(-1).lines.length >= 200)
        blocks.push({ stream, lines: [] });
      blocks.at(-1).lines.push(text.replace(ESCAPES, "").replace(CONTROLS, ""));
    }
    return blocks.map(({ stream, lines }) => ({ stream, text: `${lines.join("\n")}\n` }));
  }
}
