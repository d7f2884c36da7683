// The nets of dlib's example programs, with weights and inputs that a test can make again. A line for each gives its
// name, its number of parameters, the shape of an output, and twenty outputs at even intervals. In dlib 20's folder:
// g++ -std=c++14 -O1 -I. -DDLIB_NO_GUI_SUPPORT examples.cpp dlib/all/source.cpp && ./a.out >examples.txt
#include <dlib/dnn.h>
using namespace dlib;

void fill(tensor& t, double scale, double offset = 0) {
    for (size_t i = 0; i < t.size(); ++i) t.host()[i] = offset + scale * (i % 10007 * (i % 10007) % 10007 / 5003.0 - 1);
}

struct filler {  // Normalisations keep their first values.
    template <class L> void operator()(L& l) { fill(l.get_layer_params(), std::pow(l.get_layer_params().size(), -0.25)); }
    template <unsigned long n, unsigned long size> void operator()(embeddings_<n, size>& l) { fill(l.get_embeddings(), 1); }
    void operator()(bn_<CONV_MODE>&) {}
    void operator()(rms_norm_&) {}
};

template <class Net, class Sample> void show(const char* name, Net&& net, Sample sample, bool are_tokens = false) {
    std::vector<Sample> samples(2, sample);
    resizable_tensor x;
    net.to_tensor(samples.begin(), samples.end(), x);
    fill(x, are_tokens ? 128 : 0.5, are_tokens ? 128 : 0.5);
    net.subnet().forward(x);
    visit_computational_layers(net, filler());
    const tensor& y = net.subnet().forward(x);
    std::cout.precision(9);
    std::cout << name << " " << count_parameters(net) << " " << y.k() << " " << y.nr() << " " << y.nc();
    for (int i = 0; i < 20; ++i) std::cout << " " << y.host()[i * y.size() / 20];
    std::cout << std::endl;
}

using grey = input<matrix<unsigned char>>;
template <int N, int K, class S> using unit = relu<con<N, K, K, 1, 1, S>>;
template <class S> using halved = max_pool<2, 2, 2, 2, S>;
using lenet = loss_multiclass_log<fc<10, relu<fc<84, relu<fc<120, halved<unit<16, 5, halved<unit<6, 5, grey>>>>>>>>>>;

template <class S> using a1 = unit<10, 1, S>;
template <class S> using a2 = unit<10, 3, unit<16, 1, S>>;
template <class S> using a3 = unit<10, 5, unit<16, 1, S>>;
template <class S> using a4 = unit<10, 1, max_pool<3, 3, 1, 1, S>>;
template <class S> using b1 = unit<4, 1, S>;
template <class S> using b2 = unit<4, 3, S>;
template <class S> using b3 = unit<4, 1, max_pool<3, 3, 1, 1, S>>;
using inception = loss_multiclass_log<fc<10, relu<fc<32, halved<inception3<b1, b2, b3, halved<inception4<a1, a2, a3, a4, grey>>>>>>>>;

template <int N, int K, int stride, class S> using normed = bn_con<con<N, K, K, stride, stride, S>>;
template <int N, int stride, class S> using pair_of = normed<N, 3, 1, relu<normed<N, 3, stride, S>>>;
template <int N, int stride, class S> using neck = normed<4 * N, 1, 1, relu<normed<N, 3, stride, relu<normed<N, 1, 1, S>>>>>;
template <int N, template <int, int, class> class F = pair_of> struct wide {
    template <class S> using same = relu<add_prev1<F<N, 1, tag1<S>>>>;
    template <class S> using down = relu<add_prev2<avg_pool<2, 2, 2, 2, skip1<tag2<F<N, 2, tag1<S>>>>>>>;
    template <int count, class S> using level = repeat<count, same, S>;
    template <int count, class S> using lower = repeat<count - 1, same, down<S>>;
    template <class S> using up = repeat<2, same, relu<add_prev2<cont<N, 2, 2, 2, 2, skip1<tag2<
        bn_con<cont<N, 3, 3, 1, 1, relu<bn_con<cont<N, 3, 3, 2, 2, tag1<S>>>>>>>>>>>>;
};
template <int N, class S> using stem = relu<normed<N, 7, 2, S>>;
template <class S> using pooled = max_pool<3, 3, 2, 2, S>;
template <int N, class S> using classes = loss_multiclass_log<fc<N, avg_pool_everything<S>>>;
template <template <int, int, class> class F> using imagenet = classes<1000,
    typename wide<512, F>::template lower<3, typename wide<256, F>::template lower<6, typename wide<128, F>::template lower<4,
    typename wide<64, F>::template level<3, pooled<stem<64, input_rgb_image>>>>>>>;
using residual_digits = classes<10, wide<8>::lower<4, wide<8>::lower<10, wide<8>::same<grey>>>>;
using faces = loss_metric<fc_no_bias<128, avg_pool_everything<wide<256>::down<wide<256>::lower<3, wide<128>::lower<3,
    wide<64>::lower<4, wide<32>::level<3, pooled<stem<32, input_rgb_image>>>>>>>>>>;

template <template <class> class Tag, class S> using joined = concat2<Tag, tag9, tag9<resize_prev_to_tagged<Tag, S>>>;
using descent = wide<512>::lower<3, tag8<wide<256>::lower<3, tag7<wide<128>::lower<3, tag6<
    wide<64>::level<3, pooled<tag5<stem<64, input<matrix<rgb_pixel>>>>>>>>>>>>;
using segmentation = loss_multiclass_log_per_pixel<cont<21, 1, 1, 1, 1, relu<bn_con<cont<64, 7, 7, 2, 2, joined<tag5,
    wide<64>::up<joined<tag6, wide<128>::up<joined<tag7, wide<256>::up<joined<tag8, wide<512>::up<descent>>>>>>>>>>>>>;

template <int N, int K, int stride, int pad, class S> using grown = add_layer<cont_<N, K, K, stride, stride, pad, pad>, S>;
template <int N, int K, int stride, int pad, class S> using shrunk = add_layer<con_<N, K, K, stride, stride, pad, pad>, S>;
using code = std::array<matrix<float, 1, 1>, 100>;
using generator = loss_binary_log_per_pixel<sig<grown<1, 4, 2, 1, relu<bn_con<grown<64, 4, 2, 1,
    relu<bn_con<grown<128, 3, 2, 1, relu<bn_con<grown<256, 4, 1, 0, input<code>>>>>>>>>>>>>;
using discriminator = loss_binary_log<shrunk<1, 3, 1, 0, leaky_relu<bn_con<shrunk<256, 4, 2, 1,
    leaky_relu<bn_con<shrunk<128, 4, 2, 1, leaky_relu<shrunk<64, 4, 2, 1, grey>>>>>>>>>>;

struct quarter_ : multiply_ { quarter_() : multiply_(0.25) {} };
template <class S> using scores = add_layer<quarter_, multm_prev4<extract<0, 4, 16, 1, skip2<tag4<extract<64, 4, 1, 16, skip2<S>>>>>>>;
template <class S> using attend = add_prev1<extract<0, 1, 1, 64, multm_prev3<softmaxm<tril_mask<
    scores<tag3<extract<128, 4, 16, 1, tag2<fc_no_bias<192, rms_norm<tag1<S>>>>>>>>>>>>;
template <class S> using block = add_prev5<extract<0, 1, 1, 64, fc<64, gelu<fc<256, rms_norm<tag5<attend<S>>>>>>>>;
using tokens = matrix<int, 0, 1>;
using transformer = loss_multiclass_log<fc<257, rms_norm<repeat<3, block, positional_encodings<embeddings<257, 64, input<tokens>>>>>>>;

int main() {
    matrix<unsigned char> digit(28, 28);
    matrix<rgb_pixel> picture(227, 227);
    show("lenet", lenet(), digit);
    show("residual_digits", residual_digits(), digit);
    show("inception", inception(), digit);
    show("metric", loss_metric<fc<2, input<matrix<double>>>>(), matrix<double>(8, 1));
    show("faces", faces(), matrix<rgb_pixel>(150, 150));
    show("resnet34", imagenet<pair_of>(), picture);
    show("resnet50", imagenet<neck>(), picture);
    show("segmentation", segmentation(), picture);
    show("generator", generator(), code());
    show("discriminator", discriminator(leaky_relu_(0.2), leaky_relu_(0.2), leaky_relu_(0.2)), digit);
    show("transformer", transformer(), tokens(80), true);
}
