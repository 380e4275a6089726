# Additions to starter.yaml for the recent sources. `dataset/method` holds out one service of a dataset.
val:
  commercial voices: [tts-bench-hosted/tts:deepgram_flux_tts, tts-bench-hosted/tts:mai_voice21, tts-bench-hosted/tts:stepaudio3_tts, tts-bench-hosted/tts:xai_tts, tts-bench-hosted/tts:heygen_voice1]
  open voices: [indextts, seed-vc]
  avatars: [speakervid]
  photographs: [webmorph, generated-faces]
test:
  commercial voices: [tts-bench-hosted/tts:murf_falcon21, tts-bench-hosted/tts:openai_gpt4o_mini_tts, tts-bench-hosted/tts:resemble_ultra, tts-bench-hosted/tts:speechify_simba35, tts-bench-hosted/tts:boson_higgs31, seed-tts]
  open voices: [maskgct, local-tts-benchmark]
  avatars: [kandinsky-avatar]
  photographs: [congress, faker-sd3]
# Each is the only source of its kind (phones; calls), so its speakers are divided 3:1:1 among train, val and test.
by_speaker: [speechocean762, harper-valley]
# Most services also clone this voice. It stays in training, and the held-out services lose those clips.
training_groups: [ttsbench_ref]
