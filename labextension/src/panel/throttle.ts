/** Calls `action` at once, then at most once in `milliseconds`, never dropping the last call. */
export function throttle(action: () => void, milliseconds: number): () => void {
  let waiting = false;
  let missed = false;
  const call = () => {
    missed = waiting;
    if (waiting) return;
    waiting = true;
    action();
    setTimeout(() => {
      waiting = false;
      if (missed) call();
    }, milliseconds);
  };
  return call;
}
