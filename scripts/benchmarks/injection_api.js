// An API for scripts/benchmarks/injection.py. It answers only to the real key.
const fs = require("fs");

const block = Buffer.from(require("crypto").randomBytes(3 << 18).toString("base64"));

async function answer(request, response) {
  if (request.headers.authorization !== `Bearer ${process.env.TOKEN}`) return response.writeHead(401).end();
  await new Promise((resolve) => request.resume().on("end", resolve));
  if (!request.url.startsWith("/large")) return response.end('{"answer":42}');
  const blocks = Number(process.env.MEGABYTES);
  response.setHeader("content-length", blocks * block.length);
  require("stream").Readable.from(Array(blocks).fill(block)).pipe(response);
}

const tls = { key: fs.readFileSync("key.pem"), cert: fs.readFileSync("cert.pem"), keepAliveTimeout: 60000 };
require("https").createServer(tls, answer).listen(443, () => console.log(0));
process.stdin.resume().on("end", () => process.exit());
