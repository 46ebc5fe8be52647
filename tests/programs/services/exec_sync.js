// An HTTP server that runs its argument, a command line, for each request, and waits for it.

const { execSync } = require("node:child_process");
const http = require("node:http");

const server = http.createServer(function makeThumbnail(_request, response) {
  execSync(process.argv[2]);
  response.writeHead(200, { "Content-Length": 0 }).end();
});
server.listen(0, "127.0.0.1", () => console.log(`port ${server.address().port}\nready`));
