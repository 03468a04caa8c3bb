import { expect, test, vi } from "vitest";
import { ContactNote, shownState } from "../../src/panel/contact";
import { Feed } from "../../src/panel/feed";
import { expectOnlyText, MARKUP, useFreshPage } from "../support";

useFreshPage();

function setUp() {
  const post = vi.fn();
  const [feed, note] = [new Feed("p", post), new ContactNote()];
  const status = { runs: [], closed: false, rejoin: MARKUP };
  const state = () => shownState(feed, "running", false);
  feed.listen({ status: () => note.update(feed, state(), status) }, new AbortController().signal);
  const say = (number: number, withCurves = false, closed = false) =>
    feed.receive({
      ...{ type: "panel", panel: "p", kind: "run", number, status: { ...status, closed } },
      curves: withCurves ? { charts: [], left_out: number } : null,
    });
  return { post, feed, note: note.node, say, state };
}

test("curves that were missed are asked for, once, and again if no answer comes", () => {
  const { post, feed, say } = setUp();
  say(1, true);
  post.mockClear();
  for (let second = 0; second < 15; second++) {
    say(2);
    vi.advanceTimersByTime(1000);
  }
  expect(post.mock.calls).toEqual(Array(2).fill([{ type: "sync", number: 1, panel: "p" }]));
  say(2, true);
  expect(feed.curves.left_out).toBe(2);
});

test("a silent kernel makes the state unknown, until it speaks again", () => {
  const { note, say, state } = setUp();
  say(1, true);
  vi.advanceTimersByTime(9000);
  expect([state(), note.hidden]).toEqual(["running", true]);
  vi.advanceTimersByTime(1000);
  expect([state(), note.hidden]).toEqual(["unknown", false]);
  expectOnlyText(note);
  say(1);
  expect([state(), note.hidden]).toEqual(["running", true]);
});

test("an ended panel asks for nothing, and a lost kernel's last words change nothing", () => {
  const { post, feed, say, state } = setUp();
  say(1, true, true);
  vi.advanceTimersByTime(60_000);
  expect(post).toHaveBeenCalledOnce();
  feed.lose();
  say(2, true);
  expect(state()).toBe("unknown");
});

test("a click that the kernel has not taken is acknowledged", () => {
  const { feed, note, say } = setUp();
  say(1, true);
  feed.send({ type: "control", action: "pause" });
  vi.advanceTimersByTime(1000);
  expect(note.textContent).toContain("has not taken your click yet");
  feed.receive({ type: "taken", panel: "p" });
  expect(note.hidden).toBe(true);
});
