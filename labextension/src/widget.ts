/** `%torch_panel`: the view as an anywidget. Each rendering is a client of its own. */

import type { RenderProps } from "@anywidget/types";
import { PanelModel } from "./model";
import { Reply, Request } from "./protocol";
import { View } from "./view/view";

/** JupyterLab's widget manager tells of a shutdown in no other way. */
interface Manager {
  kernel?: { disposed?: { connect(slot: () => void): void } } | null;
}

function render({ model: widget, el }: RenderProps): () => void {
  const client = Math.random().toString(36).slice(2);
  const send = (request: Request | null) => {
    try {
      widget.send({ client, request });
    } catch {
      end();
    }
  };
  const model = new PanelModel("connecting", send);
  const end = () => model.reset("ended");
  const view = new View(model);
  view.node.classList.add("ite-inline");
  // Or else the notebook takes a letter typed into the picker for one of its shortcuts.
  view.node.addEventListener("keydown", (event) => event.key !== "Escape" && event.stopPropagation());
  el.append(view.node);

  widget.on("msg:custom", (message: { client: string; reply: Reply }) => {
    if (message.client === client) {
      return message.reply.type === "closed" ? end() : model.receive(message.reply);
    }
  });
  widget.on("comm:close", end);
  widget.on("comm_live_update", end);
  (widget.widget_manager as Manager | undefined)?.kernel?.disposed?.connect(end);

  let onScreen = false;
  const report = () => model.setVisible(onScreen && !document.hidden);
  const observer = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1)?.isIntersecting ?? false;
    report();
  });
  const leave = () => model.phase === "live" && send(null);
  observer.observe(view.node);
  document.addEventListener("visibilitychange", report);
  addEventListener("pagehide", leave);
  model.watch();

  return () => {
    leave();
    observer.disconnect();
    document.removeEventListener("visibilitychange", report);
    removeEventListener("pagehide", leave);
    view.dispose();
  };
}

export default { render };
