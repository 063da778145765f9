/** The one view that both the sidebar and the inline widget show. */

import styles from "../../style/view.css";
import { PanelModel, Phase } from "../model";
import { Place } from "../protocol";
import { button, Child, element, prose, Region, withAttributes } from "./dom";
import { drawFindings } from "./findings";
import { drawMemory, drawModels } from "./placement";
import { drawSettings } from "./settings";

const MESSAGES: Record<Exclude<Phase, "live">, string> = {
  "no-notebook": "Open a notebook or a console to see its PyTorch state.",
  "no-kernel": "There is no kernel running here.",
  "not-python": "This kernel does not run Python.",
  dead: "The kernel has stopped. Restart it to go on.",
  disconnected: "The connection to the kernel is lost.",
  ended: "The kernel or the extension has been stopped since. Run this cell again.",
  connecting: "Waiting for the kernel…",
  "not-loaded": "The extension is not loaded in this kernel. `%load_ext ipy_torchenv` loads it.",
  loading: "Loading the extension…",
  "other-version": "The kernel has another version of ipy_torchenv than this page. Install the same in both.",
};

/** What the surroundings can do. The inline widget can do neither. */
export interface Host {
  load?: () => void;
  goTo?: (place: Place) => void;
}

export class View {
  readonly node = element("div", "view");

  private readonly _message = region("message", "status");
  private readonly _error = region("alert", "alert");
  private readonly _waiting = region("waiting", "status");
  private readonly _settings = region("settings");
  private readonly _models = region("models");
  private readonly _memory = region("memory");
  private readonly _findings = region("findings");
  private readonly _openFindings = new Set<string>();
  private readonly _sections: HTMLElement;
  private readonly _unsubscribe: () => void;

  constructor(
    private readonly _model: PanelModel,
    private readonly _host: Host = {},
  ) {
    const check = button("action", "check", () => _model.act({ type: "check" }), "Check now");
    this._sections = element(
      "div",
      "sections",
      section("State", this._settings),
      section("Models", this._models),
      section("Memory", this._memory),
      section("Findings", this._findings, check),
    );
    // The styles travel with the view, because a widget may be shown in a frame or a shadow root of its own.
    this.node.append(
      element("style", "", styles),
      this._message.node,
      this._error.node,
      this._sections,
      this._waiting.node,
    );
    this._unsubscribe = _model.subscribe(() => this._update());
    this._update();
  }

  dispose(): void {
    this._unsubscribe();
    this.node.remove();
  }

  private _update(): void {
    const model = this._model;
    const { settings, models, memory, check } = model.state;
    const hasTorch = Boolean(settings);
    this._sections.hidden = !hasTorch;
    this._message.update([model.phase, hasTorch], () => (hasTorch ? [] : this._drawMessage()));
    this._error.update(model.error, () => prose(model.error));
    const waiting = model.pending.size > 0 || (hasTorch && model.refreshing);
    this._waiting.update(waiting, () => [waiting && element("p", "", "Waiting for the kernel to finish its cell…")]);
    this._models.node.setAttribute("aria-busy", String(model.refreshing));

    this._settings.update([settings, [...model.pending]], () => (settings ? drawSettings(model, settings) : []));
    this._models.update([models, model.opened], () => (models ? drawModels(model, models) : []));
    this._memory.update(memory, () => drawMemory(memory ?? []));
    this._findings.update([check, [...this._openFindings]], () =>
      drawFindings(check ?? null, {
        open: this._openFindings,
        toggle: (key) => this._toggleFinding(key),
        goTo: this._host.goTo,
      }),
    );
  }

  private _drawMessage(): Child[] {
    const { phase } = this._model;
    const text = phase === "live" ? "This kernel has not imported `torch` yet." : MESSAGES[phase];
    const load = phase === "not-loaded" && this._host.load;
    return [element("p", "", ...prose(text)), load && button("action primary", "load", load, "Load the extension")];
  }

  private _toggleFinding(key: string): void {
    if (!this._openFindings.delete(key)) {
      this._openFindings.add(key);
    }
    this._update();
  }
}

function region(name: string, role?: string): Region {
  return new Region(withAttributes(element("div", name), role ? { role } : {}));
}

function section(title: string, content: Region, action?: HTMLElement): HTMLElement {
  const heading = withAttributes(element("span", "title", title), { role: "heading", "aria-level": "3" });
  const made = element("section", "", element("div", "header", heading, action), content.node);
  return withAttributes(made, { "aria-label": title });
}
