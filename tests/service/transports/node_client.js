// Call the server with @grpc/grpc-js, from the .proto files.
// Usage: `node node_client.js ADDRESS MODEL`, with a JSON list of records on stdin. It prints the answers of
// Predict, PredictBatch and PredictStream, and the status code for an unknown model.
const fs = require("node:fs");
const path = require("node:path");
const { Readable } = require("node:stream");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const protoLoader = require("@grpc/proto-loader");

function encodeValue(value) {
  if (value === null) return { nullValue: "NULL_VALUE" };
  return typeof value === "number" ? { numberValue: value } : { stringValue: value };
}

function encodeStruct(record) {
  return { fields: Object.fromEntries(Object.entries(record).map(([name, value]) => [name, encodeValue(value)])) };
}

async function main() {
  const [address, model] = process.argv.slice(2);
  const definition = protoLoader.loadSync(["rulewood/v1/prediction.proto", "rulewood/v1/models.proto"], {
    includeDirs: [path.join(__dirname, "../../../proto")],
    defaults: true,
  });
  const { PredictionService, ModelService } = grpc.loadPackageDefinition(definition).rulewood.v1;
  const client = new PredictionService(address, grpc.credentials.createInsecure());
  const modelClient = new ModelService(address, grpc.credentials.createInsecure());
  const predict = promisify(client.predict.bind(client));
  const records = JSON.parse(fs.readFileSync(0, "utf8")).map(encodeStruct);
  const requests = records.map((record) => ({ model, record, reasons: true }));

  const unary = [];
  for (const request of requests) unary.push(await predict(request));
  const batch = await promisify(client.predictBatch.bind(client))({ model, records, reasons: true });
  const streamResponses = await Readable.from(requests).pipe(client.predictStream()).toArray();
  const schema = await promisify(modelClient.getSchema.bind(modelClient))({ model });
  const result = {
    answers: {
      unary,
      batch: batch.outcomes.map((outcome) => outcome.answer),
      stream: streamResponses.map((response) => response.outcome.answer),
    },
    inputNames: schema.inputs.map((field) => field.name),
    errorCode: await predict({ model: "absent", record: records[0] }).catch((error) => grpc.status[error.code]),
  };
  process.stdout.write(JSON.stringify(result));
  client.close();
  modelClient.close();
}

main();
