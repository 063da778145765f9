/** `%torch_panel`: the view as an anywidget. Each rendering is a client of its own. */

import type { RenderProps } from "@anywidget/types";
import { PanelModel } from "./model";
import { Reply } from "./protocol";
import { View } from "./view/view";

function render({ model: widget, el }: RenderProps): () => void {
  const client = Math.random().toString(36).slice(2);
  const model = new PanelModel("connecting", (request) => widget.send({ client, request }));
  const view = new View(model);
  view.node.classList.add("ite-inline");
  el.append(view.node);

  const receive = (message: { client: string; reply: Reply }) =>
    message.client === client && model.receive(message.reply);
  const lose = () => model.reset("disconnected");
  widget.on("msg:custom", receive);
  widget.on("comm:close", lose);
  widget.on("comm_live_update", lose);

  let onScreen = false;
  const report = () => model.setVisible(onScreen && !document.hidden);
  const observer = new IntersectionObserver((entries) => {
    onScreen = entries.at(-1)?.isIntersecting ?? false;
    report();
  });
  const leave = () => model.phase === "live" && widget.send({ client, request: null });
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
