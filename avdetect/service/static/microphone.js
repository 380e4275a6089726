// An audio worklet that posts the microphone's samples to the page in chunks.
const CHUNK_SECONDS = 0.1;

class MicrophoneProcessor extends AudioWorkletProcessor {
  #samples = [];

  process(inputs) {
    const channel = inputs[0][0] ?? [];
    this.#samples.push(...channel);
    if (this.#samples.length >= sampleRate * CHUNK_SECONDS) {
      this.port.postMessage(Float32Array.from(this.#samples));
      this.#samples = [];
    }
    return true;
  }
}

registerProcessor("microphone", MicrophoneProcessor);
