/** What one view knows of one kernel, and what it has asked of it. Knows nothing of the DOM or of Jupyter. */

import { Action, KernelState, Reply, Request, VERSION } from "./protocol";

export type Phase =
  | "no-notebook"
  | "no-kernel"
  | "not-python"
  | "dead"
  | "disconnected"
  | "ended"
  | "connecting"
  | "not-loaded"
  | "loading"
  | "other-version"
  | "live";

export const PAGE = 50;

export class PanelModel {
  phase: Phase;
  state: KernelState = {};
  error = "";
  /** From the moment the view is shown until the kernel has looked again. */
  refreshing = false;
  readonly pending = new Map<number, Action>();

  private readonly _open = new Map<string, number>();
  private readonly _listeners = new Set<() => void>();
  private _visible = false;
  private _lastId = 0;

  constructor(
    phase: Phase,
    private readonly _send: (request: Request) => void = () => undefined,
  ) {
    this.phase = phase;
  }

  /** Returns the function that ends the subscription. */
  subscribe(listener: () => void): () => void {
    this._listeners.add(listener);
    return () => this._listeners.delete(listener);
  }

  /** Whatever the kernel said before no longer holds. */
  reset(phase: Phase, error = ""): void {
    this.phase = phase;
    this.state = {};
    this.error = error;
    this.pending.clear();
    this._changed();
  }

  receive(reply: Reply): void {
    if (reply.type === "closed") {
      return this.reset("not-loaded");
    }
    if (reply.type === "done") {
      this.pending.delete(reply.id ?? -1);
      this.error = reply.error ?? "";
    } else if (reply.version !== VERSION) {
      return this.reset("other-version");
    } else {
      this.phase = "live";
      this.state = { ...this.state, ...reply.state };
      this.error = reply.state.models || reply.state.check ? "" : this.error;
      this.refreshing &&= !reply.state.models;
    }
    this._changed();
  }

  complain(error: string): void {
    this.error = error;
    this._changed();
  }

  act(action: Action): void {
    this.error = "";
    this.pending.set(++this._lastId, action);
    this._send({ ...action, id: this._lastId });
    this._changed();
  }

  /** The value that has been asked for and not yet confirmed. */
  requested(key: "device" | "grad"): string | undefined {
    const values = [...this.pending.values()].map(
      (action) => action.type === "set" && action.key === key && action.value,
    );
    return values.filter((value) => value !== false).at(-1);
  }

  setVisible(visible: boolean): void {
    if (visible !== this._visible) {
      this._visible = visible;
      this._watchIfLive();
    }
  }

  get opened(): string[] {
    return [...this._open.keys()];
  }

  isOpen(id: string): boolean {
    return this._open.has(id);
  }

  toggle(id: string): void {
    if (!this._open.delete(id)) {
      this._open.set(id, PAGE);
    }
    this._watchIfLive();
  }

  showMore(id: string, shown: number): void {
    this._open.set(id, shown + PAGE);
    this._watchIfLive();
  }

  /** Tells the kernel what this view shows. A new connection starts with it. */
  watch(): void {
    this.refreshing = this._visible;
    this._send({ type: "watch", visible: this._visible, open: Object.fromEntries(this._open) });
    this._changed();
  }

  private _watchIfLive(): void {
    if (this.phase === "live" || this.phase === "connecting") {
      this.watch();
    }
  }

  private _changed(): void {
    this._listeners.forEach((listener) => listener());
  }
}
