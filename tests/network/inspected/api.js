// An API on the listening sockets that are descriptors 0 (TLS) and 1 (plain). It appends each request to `heard`.
const { spawn } = require("child_process");
const { createHash } = require("crypto");
const fs = require("fs");
const zlib = require("zlib");

const tell = (entry) => fs.appendFileSync("heard", JSON.stringify(entry) + "\n");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function git(request, response, url, body) {
  const env = { ...process.env, GIT_PROJECT_ROOT: ".", GIT_HTTP_EXPORT_ALL: "1", REMOTE_USER: "test" };
  Object.assign(env, { PATH_INFO: url.pathname, QUERY_STRING: url.search.slice(1), REQUEST_METHOD: request.method });
  env.CONTENT_TYPE = request.headers["content-type"];
  const backend = spawn("git", ["http-backend"], { env });
  const chunks = [];
  backend.stdin.on("error", () => {}).end(body);
  backend.stdout.on("data", (chunk) => chunks.push(chunk));
  backend.on("close", () => {
    const all = Buffer.concat(chunks);
    const end = all.indexOf("\r\n\r\n");
    const headers = all.subarray(0, end).toString().split("\r\n");
    response.writeHead(200, Object.fromEntries(headers.map((line) => line.split(": "))));
    response.end(all.subarray(end + 4));
  });
}

async function answer(request, response) {
  const url = new URL(request.url, "http://api");
  const { method, headers, httpVersion: version } = request;
  const chunks = [];
  request.on("data", (chunk) => chunks.push(chunk));
  await new Promise((resolve) => ["end", "close", "error"].forEach((event) => request.on(event, resolve)));
  const body = Buffer.concat(chunks);
  tell({ method, url: request.url, headers, version, length: body.length, body: body.subarray(-200).toString() });
  const key = headers.authorization ?? url.searchParams.get("key") ?? "";
  const [, name, detail] = url.pathname.split("/");
  if (name === "repo.git") {
    if (key) return git(request, response, url, body);
    response.writeHead(401, { "www-authenticate": "Basic realm=git" }).end();
  } else if (name === "echo") {
    const login = key.startsWith("Basic ") ? Buffer.from(key.slice(6), "base64") : "";
    const text = `${key} ${login}`.trim() + "\n";
    const encode = { gzip: zlib.gzipSync, deflate: zlib.deflateSync, br: zlib.brotliCompressSync }[detail];
    if (encode) response.setHeader("content-encoding", detail);
    response.setHeader("x-echo", key);
    response.end(encode ? encode(text) : text);
  } else if (name === "slowly") {
    for (const piece of [key.slice(0, 12), key.slice(12) + "\n"]) {
      response.write(piece);
      await sleep(250);
    }
    response.end();
  } else if (name === "large") {
    response.end(`${key}\n`.repeat(100000));
  } else if (name === "part") {
    const text = `<${key}>`;
    const [first, last = text.length - 1] = headers.range.match(/\d+/g).map((it) => Math.min(it, text.length - 1));
    response.writeHead(206, { "content-range": `bytes ${first}-${last}/${text.length}` }).end(text.slice(first, last + 1));
  } else if (name === "bomb") {
    const member = zlib.gzipSync(Buffer.alloc(16 << 20, "\n"));
    response.setHeader("content-encoding", "gzip");
    response.end(Buffer.concat(Array(4).fill(member)));
  } else if (name === "events") {
    // The second event waits until the client has shown that it got the first.
    response.setHeader("content-type", "text/event-stream");
    response.write("data: 1\n\n");
    while (!fs.readFileSync("heard", "utf8").includes(`/got/${detail}`)) await sleep(10);
    response.end("data: 2\n\n");
  } else if (name === "cut") {
    response.setHeader("content-length", detail);
    response.write("part\n");
    setTimeout(() => request.socket.destroy(), 50);
  } else if (name === "files") {
    const path = "." + decodeURIComponent(url.pathname).replace(/\/$/, "/index.html");
    if (path.endsWith(".html")) response.setHeader("content-type", "text/html");
    fs.readFile(path, (error, data) => response.writeHead(error ? 404 : 200).end(data));
  } else {
    const { stream, socket } = request;
    const session = stream?.session;
    if (name === "last") setTimeout(() => (session ? session.close() : socket.end()), 20);
    response.writeHead(name === "expired" ? 401 : 200).end("hello\n");
  }
}

// It greets with the key that it was given, and then echoes each short message.
function webSocket(request, socket) {
  const accept = createHash("sha1").update(request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
  const send = (data, flags = 0x81) => socket.write(Buffer.concat([Buffer.from([flags, data.length]), data]));
  tell({ url: request.url, headers: request.headers });
  socket.write("HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n");
  socket.write(`Sec-WebSocket-Accept: ${accept.digest("base64")}\r\n\r\n`);
  const key = Buffer.from(request.headers.authorization);
  send(key.subarray(0, 12), 0x01);
  send(key.subarray(12), 0x80);
  socket.on("error", () => {});
  socket.on("data", (frame) => {
    const message = frame.subarray(6).map((byte, at) => byte ^ frame[2 + (at % 4)]);
    tell({ body: message.toString() });
    send(message, frame[0]);
    if (frame[0] === 0x88) socket.end();
  });
}

const tls = { key: fs.readFileSync("key.pem"), cert: fs.readFileSync("cert.pem"), allowHTTP1: true };
const servers = [require("http2").createSecureServer(tls, answer), require("http").createServer(answer)];
servers.forEach((server, fd) => server.on("upgrade", webSocket).listen({ fd }));
