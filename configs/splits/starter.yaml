# The starter models' held-out sources, by the manifest's `dataset` column. Every other source is for training.
# A person who appears in several splits is retained in only one: test if possible, and otherwise val.
val:
  swap: [dreamid-v, unidata, swapanyhead]
  lipsync: [livedub-study, omnitalker, mytalk]
  generated: [vqtalker, importrait, moda, sonic]
  genuine: [voxceleb2, demo-inputs, mead, styletalk]
  older voices: [freevc, diffvc, wavefit, assemvc]
  recent voices: [dittotts, speechtokenizer]
test:
  swap: [hifivfs, dreamid-omni, canonswap]
  lipsync: [diffdub, infinitetalk, syncanyone, justdubit]
  generated: [adth-qa, emotag, actalker, talk3d, x-nemo]
  genuine: [celebvtext, chem-dubbed]
  older voices: [stylespeech, univnet, starganv2vc]
  recent voices: [hiervst, voicecraft, styletts-zs]
