// An HTTP/2 server or, given its port, its clients. They have 20 sessions, of which five hold a
// stream open for events and two ask ten times a second. A line on stdin makes them report.

const http2 = require("node:http2");

function serve() {
  const server = http2.createServer((request, response) => {
    if (request.url === "/events") response.write("subscribed");
    else response.end("ok");
  });
  server.listen(0, "127.0.0.1", () => console.log(`port ${server.address().port}\nready`));
}

function ask(port) {
  let answers = 0;
  for (let i = 0; i < 20; i++) {
    const session = http2.connect(`http://127.0.0.1:${port}`);
    const get = (path) => session.request({ ":path": path }).on("end", () => answers++).resume();
    get(i < 5 ? "/events" : "/");
    if (i >= 18) setInterval(get, 100, "/");
    if (i % 4 === 0) setInterval(() => session.ping(() => {}), 2000);
  }
  process.stdin.on("data", () => console.log(`answers ${answers}\ndone`));
  setTimeout(console.log, 1000, "ready");
}

if (process.argv[2]) ask(process.argv[2]);
else serve();
